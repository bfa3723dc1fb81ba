"""The race checker: `record` runs a case under a seeded schedule, and `analyse` finds what nothing orders."""
