"""The cases that look for races: under the race checker on a CPU, and under pressure on a GPU."""
