from zlink_trio.hosting.options import HostOptions


class LocationOptions(HostOptions):
    pass
