"""From a slower case, or a failing check, to the commit that made it so."""
