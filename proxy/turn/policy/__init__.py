"""Choosing the steps that steer a turn whose output cannot be sent as it is."""
