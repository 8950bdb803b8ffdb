"""dispy's settings. Programs may read and set them all, but only `MaxFileSize` has an effect."""

MaxFileSize = 0  # the most bytes in a file that the client sends; 0 is no limit

DispyPort = 9700
ClientPort = DispyPort
NodePort = DispyPort + 1
SharedSchedulerPort = DispyPort + 2
HTTPServerPort = 8181
MsgTimeout = 10
