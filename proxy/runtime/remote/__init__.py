"""A server whose models each run in a process of their own.

The front process holds the socket, the guards, the metrics, the inspector and the stored responses. It
reads a request's `model`, passes the body on as it came, and relays the response's bytes.

    front      the front's application, and what it keeps for all models
    relay      one request in the front: waiting for its model, and relaying the response
    child      the front's hold on one model's process
    host       what that process does for the front; `__main__` starts it
    messages   what the two say to each other
    surveying  learning at start what each model is, and how much memory it takes
"""
