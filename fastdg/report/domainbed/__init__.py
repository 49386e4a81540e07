"""The runs that DomainBed itself has trained, as rows of a report. Only their results.jsonl is read."""
