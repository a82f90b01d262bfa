"""Give every input column a role."""
