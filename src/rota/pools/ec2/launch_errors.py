"""What a refused launch is held against.

Blaming the pool holds up all of its users, so it is blamed only for what no job's options can have caused.
"""

import re

from rota.model.cluster.clouds import Blame, Cloud, Shape
from rota.pools.cloud.launching import is_modest
from rota.pools.ec2.api import OF_THE_KEYS

_OF_THE_ACCOUNT = re.compile(
    r"Blocked|OptInRequired|PendingVerification|InvalidAction"
    r"|InvalidKeyPair\..*|InvalidZone\..*|InvalidUserData\..*|TagLimitExceeded|TagPolicyViolation|40[1345]"
)
_OF_THE_NETWORK = re.compile(
    r"Invalid(Subnet|Group|SecurityGroup).*|VPCIdNotSpecified|InsufficientFreeAddressesInSubnet"
)
_OF_A_SETTING = re.compile(r"iamInstanceProfile|Invalid availability zone", re.IGNORECASE)


def blame(code: str, message: str, shape: Shape, cloud: Cloud) -> Blame:
    if code.startswith(("InvalidAMI", "InvalidSnapshot")):
        return Blame.IMAGE
    if code in ("AuthFailure", "OptInRequired") and re.search("for images|Marketplace", message):
        return Blame.IMAGE  # a private one, or one whose terms the account has not accepted
    if code in OF_THE_KEYS or _OF_THE_ACCOUNT.fullmatch(code):
        return Blame.POOL
    if code == "InvalidParameterValue" and _OF_A_SETTING.search(message):
        return Blame.POOL
    # Quotas are kept by family of types, for spot machines and for disks, and a policy can forbid any part.
    modest = is_modest(shape, cloud)
    plain = shape.stock and shape.network is None and shape.disk_bytes <= cloud.disk_bytes
    if _OF_THE_NETWORK.fullmatch(code):
        wished = shape.network is not None
    elif code in ("VcpuLimitExceeded", "InstanceLimitExceeded"):
        wished = not modest
    elif code == "UnauthorizedOperation" or code.endswith("LimitExceeded"):
        wished = not (modest and plain)
    else:
        wished = True
    return Blame.SHAPE if wished else Blame.POOL
