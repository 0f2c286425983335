"""The only place that touches torch's private API."""
