"""From YAML to typed, checked values; and the table of instance types."""
