/* A TLS handshake as an ESP32 makes it. Usage: CA_FILE ADDRESS PORT NAME. Exits with 0 if it succeeds. */

#include <mbedtls/ctr_drbg.h>
#include <mbedtls/entropy.h>
#include <mbedtls/net_sockets.h>
#include <mbedtls/ssl.h>
#include <stdio.h>

#define TRY(call) if ((failure = (call))) return printf("%s: -0x%x\n", #call, -failure), 1

int main(int argc, char **argv) {
  static mbedtls_x509_crt authority;
  static mbedtls_entropy_context entropy;
  static mbedtls_ctr_drbg_context random;
  static mbedtls_ssl_config config;
  static mbedtls_ssl_context tls;
  static mbedtls_net_context net;
  int failure;
  if (argc != 5) return 2;
  mbedtls_entropy_init(&entropy);
  mbedtls_ctr_drbg_init(&random);
  mbedtls_ssl_config_init(&config);
  mbedtls_ssl_init(&tls);
  TRY(mbedtls_ctr_drbg_seed(&random, mbedtls_entropy_func, &entropy, NULL, 0));
  TRY(mbedtls_x509_crt_parse_file(&authority, argv[1]));
  TRY(mbedtls_ssl_config_defaults(&config, MBEDTLS_SSL_IS_CLIENT, MBEDTLS_SSL_TRANSPORT_STREAM, 0));
  mbedtls_ssl_conf_authmode(&config, MBEDTLS_SSL_VERIFY_REQUIRED);
  mbedtls_ssl_conf_ca_chain(&config, &authority, NULL);
  mbedtls_ssl_conf_rng(&config, mbedtls_ctr_drbg_random, &random);
  TRY(mbedtls_ssl_setup(&tls, &config));
  TRY(mbedtls_ssl_set_hostname(&tls, argv[4]));
  TRY(mbedtls_net_connect(&net, argv[2], argv[3], MBEDTLS_NET_PROTO_TCP));
  mbedtls_ssl_set_bio(&tls, &net, mbedtls_net_send, mbedtls_net_recv, NULL);
  TRY(mbedtls_ssl_handshake(&tls));
  return 0;
}
