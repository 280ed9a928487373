from zlink_trio.hosting.options import HostOptions


class HttpOptions(HostOptions):
    pass
