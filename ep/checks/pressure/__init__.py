"""What a round's `pressure` does to a rank on a GPU, so that a race which is usually won is lost."""
