"""What a running job tells of itself: its events, its activity and where its time goes."""
