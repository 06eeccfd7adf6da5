"""Which processes of this machine are one program or one app, and the files that they share.

`program`, `process` and `testing` are imported with sluicegate itself, and `groups` on the way to a
fork. So these four use nothing that is slow to import, such as `typing` or `re`.
"""
