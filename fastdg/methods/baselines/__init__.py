"""The baselines of both papers' tables. Each is an `Objective`, as a user's own would be, and its file has its name.

Their keys have DomainBed's defaults. A method that DomainBed lacks has its own paper's, or its own code's.
"""
