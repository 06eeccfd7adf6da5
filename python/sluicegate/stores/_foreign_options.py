"""Options in URLs that were written for other tools, and that mean nothing to us.

Most tune a pool, a time-out or a cache that we do not have. None bears on TLS, or on where the
data is. A name matches whatever its case, and with or without underscores and hyphens.
"""

_PRISMA = """connection_limit pool_timeout socket_timeout pgbouncer statement_cache_size
    max_connection_lifetime max_idle_connection_lifetime"""
_SQLALCHEMY = """pool_size max_overflow pool_recycle pool_pre_ping async_fallback
    prepared_statement_cache_size"""
_DJANGO = """conn_max_age conn_health_checks disable_server_side_cursors atomic_requests autocommit
    engine"""
_ANY_TOOL = f"{_PRISMA} {_SQLALCHEMY} {_DJANGO} pool encoding reconnect connect_timeout"

_OF_ONE_DATABASE = {
    "postgresql": """supa workaround pool_mode uselibpqcompat prepared_statements prepare_threshold
        command_timeout statement_timeout pool_max_conns pool_min_conns default_query_exec_mode
        target_session_attrs targetServerType loadBalanceHosts hostRecheckSeconds loginTimeout
        tcpKeepAlive reWriteBatchedInserts stringtype preferQueryMode defaultRowFetchSize
        preparedStatementCacheQueries assumeMinServerVersion""",
    "mysql": """read_timeout write_timeout use_unicode binary_prefix local_infile collation
        program_name sql_mode init_command parseTime loc timezone interpolateParams multiStatements
        connectionTimeZone serverTimezone characterEncoding useLegacyDatetimeCode autoReconnect
        allowPublicKeyRetrieval allowMultiQueries zeroDateTimeBehavior rewriteBatchedStatements
        cachePrepStmts useServerPrepStmts prepStmtCacheSize prepStmtCacheSqlLimit tcpKeepAlive""",
    "sqlite": "check_same_thread detect_types isolation_level cached_statements",
    "memcached": "no_delay tcp_nodelay binary use_pooling max_pool_size ignore_exc",
    "mongodb": "useNewUrlParser useUnifiedTopology keepAlive autoReconnect",
}

PRISMAS_OWN = (*_PRISMA.split(), "sslaccept", "schema")


def ignored_by(product: str) -> list[str]:
    return f"{_ANY_TOOL} {_OF_ONE_DATABASE[product]}".split()
