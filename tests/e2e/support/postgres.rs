//! A per-test schema on the server at `REFRAIN_TEST_POSTGRES`, reached through a TCP relay that can simulate
//! outages.

use std::net::SocketAddr;
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_postgres::config::Host;
use tokio_postgres::{Config, NoTls};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

use super::programs::skip_test;
use super::tls::Pki;
use super::{RUNTIME, block_on};

const DEFAULT_PORT: u16 = 5432;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkState {
    Up,
    /// The relay closes connections, as a stopped server does.
    Closed,
    /// The relay keeps connections open but forwards nothing, as when packets are dropped.
    Unresponsive,
}

pub struct Postgres {
    server: Config,
    schema: String,
    address: SocketAddr,
    link: watch::Sender<LinkState>,
    _relay: AbortOnDropHandle<()>,
}

impl Postgres {
    /// Creates a schema. If `REFRAIN_TEST_POSTGRES` is not set, reports the test as skipped and returns `None`.
    pub fn create_schema() -> Option<Self> {
        Self::create(None)
    }

    /// Creates a schema behind a relay that accepts only TLS connections.
    pub fn with_tls(pki: &Pki) -> Option<Self> {
        let mut config = (*pki.server_config()).clone();
        config.alpn_protocols.clear();
        Self::create(Some(Arc::new(config).into()))
    }

    fn create(tls: Option<TlsAcceptor>) -> Option<Self> {
        let Some(url) = std::env::var("REFRAIN_TEST_POSTGRES").ok().filter(|url| !url.is_empty()) else {
            skip_test("REFRAIN_TEST_POSTGRES is not set");
            return None;
        };
        let server: Config = url.parse().unwrap();
        let Host::Tcp(host) = &server.get_hosts()[0] else { panic!("REFRAIN_TEST_POSTGRES must name a TCP host") };
        let target = (host.clone(), server.get_ports().first().copied().unwrap_or(DEFAULT_PORT));
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, (link, state)) = (listener.local_addr().unwrap(), watch::channel(LinkState::Up));
        let relay = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, target.clone(), tls.clone(), state.clone()));
            }
        });
        let schema = format!("test_{}", uuid::Uuid::new_v4().simple());
        let postgres = Self { server, schema, address, link, _relay: AbortOnDropHandle::new(relay) };
        postgres.execute(format!("CREATE SCHEMA {}", postgres.schema));
        Some(postgres)
    }

    /// Returns the URL for `--store`. It has a query string, so append further parameters with `&`.
    pub fn url(&self) -> String {
        let (user, database) = (self.server.get_user().unwrap(), self.server.get_dbname().unwrap());
        let Self { address, schema, .. } = self;
        let password = self.password();
        format!("postgres://{user}:{password}@{address}/{database}?options=-csearch_path%3D{schema}")
    }

    /// Returns the password, percent-encoded as in [`Self::url`].
    pub fn password(&self) -> String {
        percent_encode(self.server.get_password().unwrap_or(b"never-asked-for"), NON_ALPHANUMERIC).to_string()
    }

    pub fn set_link_state(&self, link: LinkState) {
        self.link.send_replace(link);
    }

    /// Drops every table, to simulate a recreated database.
    pub fn drop_all_tables(&self) {
        self.execute(format!("DROP SCHEMA {0} CASCADE; CREATE SCHEMA {0}", self.schema));
    }

    fn execute(&self, script: String) {
        let server = self.server.clone();
        block_on(async move {
            let (client, connection) = server.connect(NoTls).await.unwrap();
            tokio::spawn(connection);
            client.batch_execute(&script).await.unwrap();
        });
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.set_link_state(LinkState::Closed);
        self.execute(format!("DROP SCHEMA {} CASCADE", self.schema));
    }
}

async fn relay(
    mut client: TcpStream,
    server: (String, u16),
    tls: Option<TlsAcceptor>,
    mut link: watch::Receiver<LinkState>,
) {
    let mut server = TcpStream::connect(server).await.unwrap();
    let copy = async {
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let mut client = match tls {
            None => Either::Left(&mut client),
            Some(tls) => {
                let _ssl_request = client.read_u64().await?;
                client.write_all(b"S").await?;
                Either::Right(tls.accept(&mut client).await?)
            }
        };
        copy_bidirectional(&mut client, &mut server).await
    };
    tokio::select! {
        biased;
        _ = link.wait_for(|link| *link != LinkState::Up) => {}
        _ = copy => return,
    }
    let _closed_or_changed = link.wait_for(|link| *link != LinkState::Unresponsive).await;
}
