//! The servers, through their sockets.

mod echo;
mod form;
mod guards;
mod http2;
mod ports;
mod rest;
mod saved;
