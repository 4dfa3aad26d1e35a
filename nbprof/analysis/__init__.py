"""From recorded events to tables, and from tables to conclusions."""
