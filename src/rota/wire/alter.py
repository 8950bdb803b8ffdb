"""The body of a request to alter a job.

It has a field for each option that `alter` may change, with the name and the type of the field that stores the
option. One that is left out stays as it is. This is apart from api.py, so that runners need not load the table.
"""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from rota.model.options import storing
from rota.model.options.table import OPTIONS

_ALTERABLE = {option.field: option for option in OPTIONS.values() if not option.fixed}

if TYPE_CHECKING:
    _Fields = Struct
else:
    _Fields = msgspec.defstruct(
        "_Fields",
        [(field, storing.type_of(option) | UnsetType, UNSET) for field, option in _ALTERABLE.items()],
    )


class Alter(_Fields, forbid_unknown_fields=True):
    def values(self) -> dict[str, Any]:
        """By option, as `storing.store` takes them."""
        fields = msgspec.structs.asdict(self)
        return {_ALTERABLE[field].name: value for field, value in fields.items() if value is not UNSET}
