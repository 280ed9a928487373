from zlink_trio.mesh.options import MeshOptions


class ObjectOptions(MeshOptions):
    pass
