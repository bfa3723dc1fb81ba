"""How another commit's ep has this one time a backend: `python -m ep.timing_entry DESCRIPTOR`.

Under `ep suite --base-ref`, the candidate's driver starts this in each side's environment, and shares no other code
with it. So this module's name, and the messages below, must stay as they are when anything else in ep moves.

DESCRIPTOR is a connected socket. Each request and each answer is a JSON object on one line, and the process ends when
the socket does. A request has `version` and `do`. Both ends ignore keys that they do not know, so an optional key can
be added freely. Any other change needs a new version, and this end must go on answering the older ones.

`describe` takes `backend`, and answers with:
    found       false if this commit has no backend of that name; nothing else follows then
    placements  where it runs
    rank_counts the numbers of ranks that it supports, or null for any; absent in older commits
    profiles    true if this commit answers `profile`; absent in older commits
    cases       the names of all cases that this commit has
    file        the file that defines it
    files       the file of every module that is loaded once it has been imported

`launch` takes `backend`, `placement`, `ranks`, `ranks_per_node` and `cases`, times those in fresh ranks, and answers:
    measurements, failures, software    as in version 1 of results.json
    module      that file's entry in `modules` for the backend, or null
    skipped     for each case outside the backend's limits, the reason

`profile` takes the same with one case, and `folder`. It leaves the case's traces there, and answers with nothing.

All may take `workloads`, a list of the user's own: each is the fields of a TimedWorkload that are not at their
defaults. Their cases then count as this commit's, except where it does not know one of the fields or of their values.

A request that cannot be served is answered with `error`, a message, and `status`, an exit status.
What the backend prints goes to stdout and stderr as it is.

In a job of several processes each starts one of these, with torchrun's variables set, and requests go to the first.
"""

import sys

if __name__ == "__main__":
    from ep.perf.sides.server import main

    sys.exit(main(int(sys.argv[1])))
