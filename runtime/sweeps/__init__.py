"""Many runs that differ in a few settings: their definition, their turns, their ranking and their scaling law."""
