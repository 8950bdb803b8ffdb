"""Machines on Amazon EC2, or on any cloud with its API.

A machine's name is its client token, so asking twice makes one instance, and is in a tag, by which it is found
again. Where a cloud ignores the token, instances that share a name are one machine, and are terminated together.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from rota.errors import RefusedError, RotaError, UnreachableError
from rota.model.cluster.clouds import USUAL_ARCH, Blame, InstanceType, Shape, parse_arch
from rota.model.cluster.pools import Phase, Sighting
from rota.pools.cloud import booting, calls, launching
from rota.pools.cloud.launching import GIB, MACHINE_TAG, POOL_TAG, Text
from rota.pools.contract import LaunchRefusedError, Order, Place
from rota.pools.ec2.api import AnsweredError, Api, Json, is_amazon
from rota.pools.ec2.launch_errors import blame

_Jsons = list[Json]  # within `Kind`, `list` is a method
_MIB = 1 << 20
_PHASES = {"running": Phase.RUNNING, "pending": Phase.QUEUED}
_RECLAIMED = ("Server.SpotInstanceTermination", "Server.SpotInstanceShutdown")
_ASKED_BEFORE = ("IdempotentParameterMismatch", "IdempotentInstanceTerminated")


class Options(launching.Options, frozen=True):
    endpoint_url: Text | None = None
    profile: Text | None = None
    access_key_id: Text | None = None
    secret_access_key: Text | None = None
    subnet: Text | None = None  # which has its own zone
    instance_profile: Text | None = None  # a name or an ARN
    imdsv2: bool | None = None  # whether to require it; by default, only on Amazon
    # As a machine reaches it, for the notice of a spot machine's end.
    metadata_url: Text = "http://169.254.169.254"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.access_key_id is None) != (self.secret_access_key is None):
            raise ValueError("`access_key_id` and `secret_access_key` go together")
        if self.profile and self.access_key_id:
            raise ValueError("give either `profile` or `access_key_id`")
        if self.endpoint_url and urlsplit(self.endpoint_url).scheme not in ("http", "https"):
            raise ValueError("`endpoint_url` must start with https:// or http://")
        metadata = urlsplit(self.metadata_url)
        if metadata.scheme != "http" or not metadata.hostname or metadata.port == 0:
            raise ValueError("`metadata_url` must be like http://HOST or http://HOST:PORT")
        self.check_tags(most=46, key_length=128, value_length=256)  # EC2 allows 50
        if any(key.lower().startswith("aws:") for key in self.tags):
            raise ValueError("tags that start with `aws:` are set by the cloud")


class Kind:
    def __init__(self, place: Place, options: Options) -> None:
        assert place.spec.cloud
        self._place, self._options, self._cloud = place, options, place.spec.cloud
        keys = options.access_key_id, options.secret_access_key
        self._api = Api(options.endpoint_url, options.region, options.profile, keys, options.ca_bundle)

    def launch(self, order: Order) -> None:
        assert order.boot
        shape, tags = order.boot.shape, self._tags(order)
        with launching.blaming_the_pool():
            try:
                reply = self._api.call("run_instances", **self._request(order, shape, tags))
            except AnsweredError as error:
                if error.cloud_code in _ASKED_BEFORE:
                    return
                against = blame(error.cloud_code, error.message, shape, self._cloud)
                raise LaunchRefusedError(error.message, against) from None
        # Some clouds ignore tags at launch, and such an instance would never be listed.
        if bare := [each["InstanceId"] for each in reply.get("Instances", ()) if not _name_of(each)]:
            try:
                self._api.call("create_tags", Resources=bare, Tags=tags)
            except RefusedError as error:
                raise UnreachableError(f"{bare[0]} was made, but cannot be tagged: {error}") from None

    def list(self) -> list[Sighting]:
        seen = map(_sighting, self._instances(POOL_TAG, launching.pool_label(self._place)))
        return calls.machines(each for each in seen if each.name.startswith(self._place.prefix))

    def terminate(self, machine: Sighting) -> None:
        calls.for_each_instance(machine, self._terminate)

    def last_words(self, name: str) -> str:
        try:
            for instance in self._instances(MACHINE_TAG, name)[:1]:
                reply = self._api.call("get_console_output", InstanceId=instance["InstanceId"])
                return booting.last_words(reply.get("Output") or "")
        except (RotaError, ValueError):  # the latter if it is not in base64
            pass
        return ""

    def describe(self, names: tuple[str, ...]) -> tuple[InstanceType, ...]:
        hint = "correct the name, or give its cpus and mem in instance_types"
        if not names:  # which would mean all
            return ()
        try:
            listed = self._api.pages("describe_instance_types", "InstanceTypes", InstanceTypes=names)
        except AnsweredError as error:
            about_types = error.cloud_code in ("InvalidInstanceType", "InvalidAction")
            raise RefusedError(error.message, hint if about_types else None) from None
        found = {each["InstanceType"]: each for each in listed if "VCpuInfo" in each and "MemoryInfo" in each}
        if unknown := [name for name in names if name not in found]:
            raise RefusedError(f"the cloud does not describe the instance type {unknown[0]}", hint)
        return tuple(_instance_type(found[name]) for name in names)

    def _terminate(self, instance: str) -> None:
        try:
            self._api.call("terminate_instances", InstanceIds=[instance])
        except AnsweredError as error:
            if error.cloud_code != "InvalidInstanceID.NotFound":
                raise

    def _instances(self, tag: str, value: str) -> _Jsons:
        filters = _filters({f"tag:{tag}": [value]})
        reservations = self._api.pages(
            "describe_instances", "Reservations", Filters=filters, MaxResults=1_000
        )
        return [instance for reservation in reservations for instance in reservation.get("Instances", ())]

    def _tags(self, order: Order) -> _Jsons:
        tags = {"Name": order.name} | launching.tags(self._place, order, self._options)
        return [{"Key": key, "Value": value} for key, value in tags.items()]

    def _request(self, order: Order, shape: Shape, tags: _Jsons) -> Json:
        options = self._options
        if shape.max_price is not None:
            order = replace(order, arguments=(*order.arguments, f"--spot-metadata={options.metadata_url}"))
        request: Json = {
            "ClientToken": order.name,
            "ImageId": shape.image,
            "InstanceType": shape.type.name,
            "MinCount": 1,
            "MaxCount": 1,
            "UserData": launching.user_data(self._place, order, options),
            "InstanceInitiatedShutdownBehavior": "terminate",
            **self._network(shape),
        }
        tagged = ["instance"]
        if volumes := self._volumes(shape):
            request["BlockDeviceMappings"] = volumes
            tagged.append("volume")
        if shape.max_price is not None:
            spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            spot["MaxPrice"] = f"{shape.max_price:f}"
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": spot}
            tagged.append("spot-instances-request")
        if options.key_name:
            request["KeyName"] = options.key_name
        if profile := options.instance_profile:
            request["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        if is_amazon(self._api.url) if options.imdsv2 is None else options.imdsv2:
            request["MetadataOptions"] = {"HttpEndpoint": "enabled", "HttpTokens": "required"}
        return request | {"TagSpecifications": [{"ResourceType": kind, "Tags": tags} for kind in tagged]}

    def _volumes(self, shape: Shape) -> _Jsons:
        """The image's own, which need not say that they go with the instance."""
        images = self._api.call("describe_images", ImageIds=[shape.image]).get("Images")
        if not images:
            raise LaunchRefusedError(f"the cloud has no image {shape.image}", Blame.IMAGE)
        state = images[0].get("State", "available")
        unready = None if state == "available" else state
        launching.check_image(shape, unready=unready, system=images[0].get("Platform"))
        volumes: dict[str, Json] = {
            each["DeviceName"]: {"DeleteOnTermination": True}
            | {key: value for key, value in each["Ebs"].items() if key == "VolumeSize"}
            for each in images[0].get("BlockDeviceMappings", ())
            if "Ebs" in each
        }
        if shape.disk_bytes:
            if "VolumeSize" not in (root := volumes.get(images[0].get("RootDeviceName"), {})):
                raise LaunchRefusedError(
                    f"the image {shape.image} has no root volume to enlarge", Blame.SHAPE
                )
            root["VolumeSize"] += math.ceil(shape.disk_bytes / GIB)
        return [{"DeviceName": device, "Ebs": volume} for device, volume in volumes.items()]

    def _network(self, shape: Shape) -> Json:
        options = self._options
        subnet = launching.network_of(shape, self._cloud, options.subnet)
        ids = [group for group in options.security_groups if re.fullmatch(r"sg-[0-9a-f]+", group)]
        names = [group for group in options.security_groups if group not in ids]
        request: Json
        if subnet:  # with which EC2 takes no group by its name
            request = {"SubnetId": subnet, "SecurityGroupIds": [*ids, *self._groups(names, subnet)]}
        else:
            placement = options.zone and {"AvailabilityZone": options.zone}
            request = {"SecurityGroupIds": ids, "SecurityGroups": names, "Placement": placement}
        return {key: value for key, value in request.items() if value}

    def _groups(self, names: Sequence[str], subnet: str) -> tuple[str, ...]:
        if not names:
            return ()
        subnets = self._api.call("describe_subnets", SubnetIds=[subnet]).get("Subnets")
        if not subnets:
            raise AnsweredError("InvalidSubnetID.NotFound", f"there is no subnet {subnet}")
        filters = _filters({"vpc-id": [subnets[0]["VpcId"]], "group-name": names})
        groups = self._api.pages("describe_security_groups", "SecurityGroups", Filters=filters)
        ids = {group["GroupName"]: group["GroupId"] for group in groups}
        if unknown := [name for name in names if name not in ids]:
            raise AnsweredError("InvalidGroup.NotFound", f"the network of {subnet} has no group {unknown[0]}")
        return tuple(ids[name] for name in names)


def _filters(wanted: Json) -> _Jsons:
    return [{"Name": name, "Values": values} for name, values in wanted.items()]


def _name_of(instance: Json) -> str:
    return next((tag.get("Value", "") for tag in instance.get("Tags", ()) if tag["Key"] == MACHINE_TAG), "")


def _sighting(instance: Json) -> Sighting:
    name, key = _name_of(instance), instance["InstanceId"]
    state = instance.get("State", {}).get("Name", "unknown")
    if state in _PHASES:
        return Sighting(name, key, _PHASES[state])
    reason = instance.get("StateReason", {})
    said = reason.get("Message") or instance.get("StateTransitionReason") or f"it is {state}"
    is_reclaimed = reason.get("Code") in _RECLAIMED
    return Sighting(name, key, Phase.ENDED, said, gone=state == "terminated", reclaimed=is_reclaimed)


def _instance_type(said: Json) -> InstanceType:
    gpu_devices = said.get("GpuInfo", {}).get("Gpus", ())
    arches = [parse_arch(arch) for arch in said.get("ProcessorInfo", {}).get("SupportedArchitectures", ())]
    on_gpu = min((gpu.get("MemoryInfo", {}).get("SizeInMiB", 0) for gpu in gpu_devices), default=0)
    return InstanceType(
        said["InstanceType"],
        cpus=said["VCpuInfo"]["DefaultVCpus"],
        memory_bytes=said["MemoryInfo"]["SizeInMiB"] * _MIB,
        gpus=sum(gpu.get("Count", 0) for gpu in gpu_devices),
        gpu_memory_bytes=on_gpu * _MIB or None,
        arch=USUAL_ARCH if USUAL_ARCH in arches or not arches else arches[0],
    )
