"""What a user brings, and how it is found."""
