"""A small package in the shape of DomainBed, written for these tests. It holds none of its code."""
