"""What the lab's cloud has, be it real or the stand-in."""

AUTH_URL = "http://127.0.0.1:5000/v3"
NOVA_PORT = 8774
PROJECTS = ("orbits", "another")
PASSWORD = "sesame"
NETWORKS = ("campus", "private")
IMAGE_GIB = 3
FLAVORS = {
    "small": {"vcpus": 1, "ram": 2048, "disk": 20, "extra_specs": {}},
    "diskless": {"vcpus": 4, "ram": 8192, "disk": 0, "extra_specs": {}},
    "a100": {"vcpus": 8, "ram": 8192, "disk": 20, "extra_specs": {"pci_passthrough:alias": "a100:2, nvme:1"}},
    "vgpu": {"vcpus": 2, "ram": 4096, "disk": 20, "extra_specs": {"resources:VGPU": "1"}},  # no host has one
}
# "empty" has no data, and "snapshot" was made of a server that booted from a volume of 5G.
IMAGES = ("debian", "twice", "twice", "empty", "snapshot")


def snapshot_mapping(snapshot_id):
    """As Nova writes it into such an image."""
    volume = {"source_type": "snapshot", "destination_type": "volume", "snapshot_id": snapshot_id}
    volume |= {"boot_index": 0, "volume_size": 5, "device_name": "/dev/vda", "delete_on_termination": False}
    return [volume]
