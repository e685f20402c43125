from rl.core.heap import hurry_start

hurry_start()  # Also in the processes that tests spawn.
