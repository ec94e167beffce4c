// Publishes a JPEG each second and prints its label: for an AI-Thinker ESP32-CAM, with the PubSubClient library.
// It has not been compiled, or run on a real board.

#include <PubSubClient.h>
#include <WiFi.h>
#include <WiFiClientSecure.h>
#include <esp_camera.h>

const char *WIFI_NAME = "...", *WIFI_PASSWORD = "...";
const IPAddress AGENT(192, 168, 1, 20);  // any agent
const char *PASSWORD = "...";            // from `edgesched service add camera`
// From `edgesched ca`.
const char *AUTHORITY = R"(-----BEGIN CERTIFICATE-----
...
-----END CERTIFICATE-----
)";
const char *REQUESTS = "edgesched/v1/default/infer/camera/lamp/press-4";
const char *REPLIES = "edgesched/v1/default/results/camera/press-4";

WiFiClientSecure network;
PubSubClient mqtt(network);  // its 256-byte buffer holds any reply; the picture is streamed past it
bool answered;

void onReply(char *topic, byte *payload, unsigned int length) {
  Serial.write(payload, length);  // a label, or {"error": ...}
  Serial.println();
  answered = true;
}

void setup() {
  Serial.begin(115200);
  camera_config_t camera = {};
  camera.pin_pwdn = 32, camera.pin_reset = -1, camera.pin_xclk = 0;
  camera.pin_sccb_sda = 26, camera.pin_sccb_scl = 27;
  camera.pin_d0 = 5, camera.pin_d1 = 18, camera.pin_d2 = 19, camera.pin_d3 = 21;
  camera.pin_d4 = 36, camera.pin_d5 = 39, camera.pin_d6 = 34, camera.pin_d7 = 35;
  camera.pin_vsync = 25, camera.pin_href = 23, camera.pin_pclk = 22;
  camera.xclk_freq_hz = 20000000;
  camera.pixel_format = PIXFORMAT_JPEG, camera.frame_size = FRAMESIZE_QQVGA;
  camera.jpeg_quality = 12, camera.fb_count = 1;
  ESP_ERROR_CHECK(esp_camera_init(&camera));
  WiFi.begin(WIFI_NAME, WIFI_PASSWORD);
  network.setCACert(AUTHORITY);
  mqtt.setServer(AGENT, 1883).setCallback(onReply);
}

void loop() {
  delay(1000);
  if (!mqtt.connected()) {  // as after a failover
    if (WiFi.status() != WL_CONNECTED) return;
    network.stop();
    // Every node's certificate has this name. mbedTLS 2 cannot check an address.
    if (!network.connect(AGENT, 1883, "edgesched.internal", AUTHORITY, nullptr, nullptr)) return;
    if (!mqtt.connect("press-4", "camera", PASSWORD)) return;
    mqtt.subscribe(REPLIES);
  }
  camera_fb_t *frame = esp_camera_fb_get();
  if (!frame) return;
  answered = false;
  mqtt.beginPublish(REQUESTS, frame->len, false);
  mqtt.write(frame->buf, frame->len);
  mqtt.endPublish();
  esp_camera_fb_return(frame);
  // The mesh answers within 10 s, if only with an error.
  for (unsigned long sent = millis(); !answered && mqtt.loop() && millis() - sent < 12000;) delay(1);
}
