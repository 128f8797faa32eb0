"""Models that each run in a process of their own, which the server's process, the front, controls.

    models    `RemoteModel`, which sends each call to the model's process, and the server's start
    process   the front's hold on one process: starting it, and seeing it end or hang
    host      what that process does for the front; `__main__` starts it
    link      calls between the two

Only the event loop of each process uses these classes.
"""
