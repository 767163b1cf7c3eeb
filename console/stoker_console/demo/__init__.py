"""`stoker demo`: its `fleet`, the `crowd` that loads it, the `story` of what comes of that, and its `captions`."""
