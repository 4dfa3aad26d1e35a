"""What can be worked out from finished profiles: findings, means and stragglers."""
