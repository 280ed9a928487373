from zlink_trio.locations.options import LocationOptions


class MeshOptions(LocationOptions):
    pass
