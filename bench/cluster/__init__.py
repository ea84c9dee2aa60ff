"""A cluster on loopback: the real etcd, API server and scheduler, over simulated nodes with real daemons."""
