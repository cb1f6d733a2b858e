// Package textfile turns the bytes of a file into text.
package textfile

import (
	"bytes"
	"errors"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode follows and drops a byte order mark, of UTF-8 or UTF-16. It changes
// nothing else, so the result may be invalid UTF-8. Its errors never quote the text.
func Decode(data []byte) (string, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil || bytes.IndexByte(data, 0) >= 0 {
		return "", errors.New("this is not text, or is UTF-16 with no byte order mark: save it as UTF-8")
	}
	return string(data), nil
}

// Read reads the named file and decodes it.
func Read(name string) (string, error) {
	data, err := os.ReadFile(name)
	if err != nil {
		return "", err
	}
	return Decode(data)
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// LF makes every line end a line feed.
func LF(text string) string { return lineEnds.Replace(text) }
