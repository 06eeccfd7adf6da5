"""The two drivers of the core's tasks: one that blocks, and one that awaits.

Whatever may have to wait returns its result if it can, and else a `Task`. A driver polls that, and
does what it asks: sleeps, makes a call to a remote store, or awaits one of the app's functions. If
the driver is interrupted, it cancels the task and polls on, so that what was charged is given back.
"""
