"""The names of the three rules of selection. docs/search.md describes them."""

SOURCE, LEAVE_ONE_OUT, ORACLE = "source", "leave_one_out", "oracle"
CHOSEN_BY = {SOURCE: "source validation", LEAVE_ONE_OUT: "leave-one-domain-out validation", ORACLE: "the oracle"}

OUR_ORACLE = "fastdg's oracle takes the step that source validation selects, and chooses on the images that it reports."
THEIR_ORACLE = "DomainBed's oracle takes the last step, and chooses on a part of the target that it does not report."
