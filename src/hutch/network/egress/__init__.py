"""The process that carries sandboxes' traffic. It has no privileges, and outlives the daemon.

The hub passes on no packet. It shows each opening one to this process, which connects for the guest if it may, and
only then lets the guest's own handshake go on. So a connection that is refused, by a rule or by its server, fails.
"""
