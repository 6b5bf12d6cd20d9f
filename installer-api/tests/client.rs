//! The API client, against a server on loopback that gives one fixed reply.
#![allow(clippy::unwrap_used)]

use std::time::{Duration, Instant};

use installer_api::client::{Api, ApiError};
use installer_api::manifest::InputKind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

/// The error of reading a Secret from a server that sends `reply`, and then keeps the connection open.
async fn error_after(reply: String, timeout: Duration) -> ApiError {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut connection, _) = listener.accept().await.unwrap();
        assert!(connection.read(&mut [0; 4096]).await.unwrap() > 0);
        connection.write_all(reply.as_bytes()).await.unwrap();
        std::future::pending::<()>().await;
    });
    let mut config = kube::Config::new(url.parse().unwrap());
    config.root_cert = Some(Vec::new());
    let api = Api::new(config, "test").unwrap().with_timeout(timeout);
    api.get_content("demo", InputKind::Secret, "key")
        .await
        .unwrap_err()
}

fn reply(status: &str, headers: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

#[tokio::test]
async fn retry_after_is_waited_out_even_past_the_requests_deadline() {
    let began = Instant::now();
    let error = error_after(
        reply("429 Too Many Requests", "Retry-After: 3\r\n", "slow down"),
        Duration::from_secs(2),
    )
    .await;
    assert!(began.elapsed() >= Duration::from_secs(3));
    assert!(error.code() == Some(429) && error.is_transient(), "{error}");
}

#[tokio::test]
async fn a_body_that_stalls_is_abandoned_at_the_deadline() {
    let error = error_after(
        "HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{".into(),
        Duration::from_millis(200),
    )
    .await;
    assert_eq!(
        error.to_string(),
        "GET /api/v1/namespaces/demo/secrets/key: no reply in 200ms"
    );
    assert!(error.is_transient());
}

#[tokio::test]
async fn a_reply_that_cannot_be_parsed_is_not_quoted() {
    let error = error_after(
        reply("200 OK", "", r#"{"data": "hunter2"}"#),
        Duration::from_secs(60),
    )
    .await;
    assert!(
        error.to_string().contains("unexpected form")
            && !format!("{error} {error:?}").contains("hunter2"),
        "{error:?}"
    );
}
