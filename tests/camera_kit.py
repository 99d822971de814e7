"""Cameras on loopback that speak HTTP MJPEG, or RTSP with H.264 over interleaved TCP."""

import base64
import io
import itertools
import re
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np
from PIL import Image

USER, PASSWORD, TOKEN = "nightshift", "hunter%402", "t0ps3cret"
SECRETS = (USER, "hunter", TOKEN)
_LOGIN = base64.b64encode(f"{USER}:hunter@2".encode()).decode()
_SDP = "v=0\r\ns=Camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"


def picture(number):
    """Red, green and blue in turn, with the next colour in the top left corner."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[..., number % 3] = 200
    pixels[:16, :16] = np.roll(pixels[0, 0], 1)
    return pixels


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                self.server.requests.append(request)
                if (self._http if request.startswith("GET") else self._rtsp)(request):
                    return

    def _http(self, request):
        if self.server.reply:
            self.wfile.write(self.server.reply)
        elif _LOGIN not in request:
            self.wfile.write(b'HTTP/1.0 401 Unauthorized\r\nWWW-Authenticate: Basic realm="x"\r\n\r\n')
        else:
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n"
            )
            for number in self._numbers():
                Image.fromarray(picture(number)).save(jpeg := io.BytesIO(), "JPEG")
                head = f"--b\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
        return True

    def _rtsp(self, request):
        verb, sequence = request.split()[0], re.search(r"CSeq: \d+", request)[0]
        status, rest = "200 OK", "Session: 1\r\n\r\n"
        if _LOGIN not in request:
            status, rest = "401 Unauthorized", 'WWW-Authenticate: Basic realm="x"\r\n\r\n'
        elif verb == "DESCRIBE":
            rest = f"Content-Type: application/sdp\r\nContent-Length: {len(_SDP)}\r\n\r\n{_SDP}"
        elif verb == "SETUP":
            rest = f"Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n{rest}"
        self.wfile.write(f"RTSP/1.0 {status}\r\n{sequence}\r\n{rest}".encode())
        if verb == "PLAY":
            self._play()
        return verb == "PLAY"

    def _play(self):
        """Each unit is small enough for one RTP packet (RFC 6184), which is framed as in RFC 2326, 10.12."""
        encoder, sequence = av.CodecContext.create("libx264", "w"), itertools.count()
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = 64, 48, "yuv420p", Fraction(1, 50)
        encoder.options = {"tune": "zerolatency", "preset": "ultrafast", "threads": "1"}
        for number in self._numbers():
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame.pts = number
            units = re.split(b"\0?\0\0\1", b"".join(map(bytes, encoder.encode(frame))))[1:]
            for unit in units:
                marker = 128 * (unit is units[-1])
                packet = struct.pack(">BBHII", 128, 96 + marker, next(sequence), 1800 * number, 1) + unit
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)

    def _numbers(self):
        server = self.server
        count, stalls = server.sessions.pop(0) if server.sessions else (10**4, False)
        for number in range(count):
            yield number
            if server.closed.wait(0.02):
                return
        if stalls:
            server.closed.wait()


@contextmanager
def camera(scheme="http", sessions=(), reply=None, tls=None):
    """`sessions` gives the first connections' numbers of frames, and whether each then stalls or drops."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.daemon_threads, server.closed = True, threading.Event()
        server.sessions, server.reply, server.requests = list(sessions), reply, []
        server.host = f"127.0.0.1:{server.server_address[1]}"
        server.address = f"{scheme}://{USER}:{PASSWORD}@{server.host}/live?token={TOKEN}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closed.set()
            server.shutdown()
