"""Agents: tools, the loop that calls them, and the gateway for outside harnesses."""
