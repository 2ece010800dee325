//! Requests through proxies.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use ftc_formats::hub::Proxies;

use super::Hub;
use super::server::{listen, read_head};
use crate::support::assert_refused;

/// The port that a client asks an HTTP proxy for.
fn connect(mut client: &TcpStream) -> u16 {
    let port = read_head(client)[0].split([' ', ':']).nth(2).unwrap().parse().unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    port
}

/// The same of a SOCKS 5 proxy.
fn socks(mut client: &TcpStream) -> u16 {
    let read = move |count: u8| {
        let mut bytes = vec![0; count.into()];
        { client }.read_exact(&mut bytes).unwrap();
        bytes
    };
    read(read(2)[1]);
    client.write_all(&[5, 0]).unwrap();
    let is_name = read(4)[3] == 3;
    read(if is_name { read(1)[0] } else { 4 });
    let port = u16::from_be_bytes(read(2).try_into().unwrap());
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
    port
}

/// A proxy that leads to the loopback interface, whatever the host. It counts its connections.
fn proxy(scheme: &str, handshake: fn(&TcpStream) -> u16) -> (Option<String>, Arc<Mutex<usize>>) {
    let connections = Arc::new(Mutex::new(0));
    let counter = connections.clone();
    let address = listen(move |client| {
        *counter.lock().unwrap() += 1;
        let server = TcpStream::connect(("127.0.0.1", handshake(&client))).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &server));
            _ = io::copy(&mut &server, &mut &client);
            _ = client.shutdown(Shutdown::Both);
        });
    });
    (Some(format!("{scheme}://{address}")), connections)
}

#[test]
fn every_request_takes_the_proxy_for_its_scheme() {
    for has_own in [true, false] {
        let mut hub = Hub::start();
        let [(http, own), (https, other), (all, general)] =
            [proxy("http", connect), proxy("http", connect), proxy("socks5", socks)];
        hub.settings.proxies = Proxies { http: http.filter(|_| has_own), https, all, exempt: None };
        hub.use_model(None).unwrap();
        let (requests, counts) = (hub.server().requests.len(), [own, other, general].map(|it| *it.lock().unwrap()));
        assert_eq!(counts, if has_own { [requests, 0, 0] } else { [0, 0, requests] });
    }
}

#[test]
fn a_proxy_that_fails_is_named_and_never_passed_over() {
    let mut hub = Hub::start();
    let hangs_up = listen(drop);
    for (address, words) in [
        (format!("socks5://me:secret@{hangs_up}"), "through the proxy in ALL_PROXY"),
        (format!("gopher://me:secret@{hangs_up}"), "ALL_PROXY is not the address of a proxy"),
    ] {
        hub.settings.proxies.all = Some(address);
        let result = hub.locate("owner/name", None);
        assert!(!format!("{result:?}").contains("secret"));
        assert_refused(result, &[words]);
    }
    assert_eq!(hub.server().requests, [""; 0]);
    hub.settings.proxies.exempt = Some("127.0.0.1".into());
    hub.use_model(None).unwrap();
}
