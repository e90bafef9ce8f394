//! HBONE: TLS 1.3 records and HTTP/2 CONNECT as state machines, their driver and a tunnel pool.
