"""What tests share: clusters, models of the outside world, and ways to wait."""
