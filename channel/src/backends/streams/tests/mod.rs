mod rotation;
mod slow_server;
mod state;
