"""Making rota known to other libraries. None of them is a dependency, so each is imported only on request."""

from rota.errors import UsageError


def register_joblib() -> None:
    """Make `joblib.parallel_config(backend="rota")` work. It takes an Executor's options, or `executor=`."""
    try:
        from joblib import parallel
    except ImportError as error:
        raise UsageError("joblib is not installed", "run `pip install joblib`") from error
    if not hasattr(parallel.ParallelBackendBase, "submit"):
        raise UsageError("rota needs joblib 1.5 or newer", "run `pip install --upgrade joblib`")

    from rota.compat.joblib.backend import Backend

    parallel.register_parallel_backend("rota", Backend)
