use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Certificate, Method, RequestBuilder};
use serde_json::Value;

use super::{Server, client};

/// The API of a server, as its kubeconfig names it.
#[derive(Clone)]
pub struct Api {
    pub http: reqwest::Client,
    pub base: String,
    pub token: String,
}

impl Api {
    pub fn of(server: &Server) -> Self {
        let config: Value =
            serde_saphyr::from_slice(&std::fs::read(server.path("leat-data/kubeconfig")).unwrap())
                .unwrap();
        let text = |pointer: &str| config.pointer(pointer).unwrap().as_str().unwrap().to_owned();
        let authority =
            BASE64_STANDARD.decode(text("/clusters/0/cluster/certificate-authority-data")).unwrap();
        let http =
            client().tls_certs_only([Certificate::from_pem(&authority).unwrap()]).build().unwrap();
        Self { http, base: text("/clusters/0/cluster/server"), token: text("/users/0/user/token") }
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.base)).bearer_auth(&self.token)
    }

    pub async fn call(&self, method: Method, path: &str, body: Value) -> (u16, Value) {
        let response = self.request(method, path).json(&body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        let response = self.request(Method::GET, path).send().await.unwrap();
        serde_json::from_value(response.json::<Value>().await.unwrap()["items"].take()).unwrap()
    }

    /// Reads a watch until one of its lines has `text`.
    pub async fn watch(&self, path: &str, text: &str) -> Vec<Value> {
        let (mut response, mut seen) =
            (self.request(Method::GET, path).send().await.unwrap(), String::new());
        while !(seen.contains(text) && seen.ends_with('\n')) {
            seen += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
        }
        seen.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
