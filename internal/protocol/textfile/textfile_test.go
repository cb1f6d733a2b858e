package textfile_test

import (
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

func TestByteOrderMarkChoosesTheEncoding(t *testing.T) {
	for _, data := range []string{"é\r\n", "\ufeffé\r\n", "\xff\xfe\xe9\x00\r\x00\n\x00", "\xfe\xff\x00\xe9\x00\r\x00\n"} {
		if text, err := textfile.Decode([]byte(data)); text != "é\r\n" || err != nil {
			t.Errorf("%q reads as %q, %v", data, text, err)
		}
	}
}

func TestUnmarkedUTF16AndUTF32AreRefusedWithTheFix(t *testing.T) {
	for _, data := range []string{"a\x00b\x00", "\x00a\x00b", "\xff\xfe\x00\x00a\x00\x00\x00"} {
		if _, err := textfile.Decode([]byte(data)); err == nil || !strings.Contains(err.Error(), "save it as UTF-8") {
			t.Errorf("%q: %v", data, err)
		}
	}
}

func TestEveryLineEndBecomesLF(t *testing.T) {
	if got := textfile.LF("a\r\nb\rc\n"); got != "a\nb\nc\n" {
		t.Errorf("got %q", got)
	}
}
