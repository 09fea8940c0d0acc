"""What a run will take, found out before it starts: the size of its data, a few measured steps, and estimates."""
