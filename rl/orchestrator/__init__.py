"""Deciding what runs where and when: the scheduler, placement, pools of actors and their supervision."""
