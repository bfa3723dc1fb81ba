"""A launch under the profiler. An older commit's ranks load these files too, so they import no other part of ep."""
