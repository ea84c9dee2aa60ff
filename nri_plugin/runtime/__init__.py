"""The container runtime's protocols: NRI in `nri/` and CRI in `cri/`.

Both turn the runtime's messages into calls of the placer, and deliver its updates. They touch the runtime's
sockets and nothing else, and reach the engine only through `service`.
"""
