"""What every store must decide, as pytest tests.

Import `*` from here into a test module, and give it a fixture called `store`.
"""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{it}" for it in ("_decisions", "_model", "_sharing")))

from sluicegate.stores.conformance._decisions import *  # noqa: E402, F403
from sluicegate.stores.conformance._sharing import *  # noqa: E402, F403
