package proxy

import (
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/retryledger/retryledger/internal/client/spool"
)

// prefixSize is that of the compression flag and the length before each message.
const prefixSize = 5

var (
	errTooLarge = errors.New("the message is too large")
	errBrokeOff = errors.New("the message broke off")
)

// decompressors are those that gRPC's libraries have built in.
var decompressors = map[string]func(io.Reader) (io.ReadCloser, error){
	"gzip":    func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) },
	"deflate": zlib.NewReader,
}

// framed is a body that has one message.
type framed struct {
	body *spool.Spool
	// encoding is empty if the message is not compressed. size is what it has once it is not.
	encoding string
	size     int64
}

// admitMessage reads a request's body into a spool, but no further than its one message may go.
func admitMessage(into *spool.Spool, body io.Reader, limit int64) error {
	_ = into.Keep(body, prefixSize, prefixSize) // A prefix that broke off is found below.
	_, size, err := readPrefix(into.Reader(), limit)
	if err != nil {
		return err
	}
	if err = into.Admit(body, prefixSize+size, prefixSize+size+1); err != nil && !errors.Is(err, spool.ErrFull) {
		return errBrokeOff
	}
	return err
}

func readPrefix(body io.Reader, limit int64) (flag byte, size int64, _ error) {
	var prefix [prefixSize]byte
	if _, err := io.ReadFull(body, prefix[:]); err != nil {
		return 0, 0, errors.New("no message came")
	}
	if size = int64(binary.BigEndian.Uint32(prefix[1:])); size > limit {
		return 0, 0, errTooLarge
	}
	return prefix[0], size, nil
}

// framedIn checks that body has one message, of at most limit bytes both before and after it is decompressed.
func framedIn(h http.Header, body *spool.Spool, limit int64) (framed, error) {
	flag, size, err := readPrefix(body.Reader(), limit)
	f := framed{body: body, encoding: h.Get(encodingHeader)}
	switch {
	case err != nil:
		return f, err
	case body.Len() < prefixSize+size:
		return f, errBrokeOff
	case body.Len() > prefixSize+size:
		return f, errors.New("more than one message came")
	case flag == 0:
		return framed{body: body, size: size}, nil
	case flag > 1 || decompressors[f.encoding] == nil:
		return f, fmt.Errorf("the message is compressed with %.40q, and the proxy reads only gzip and deflate", f.encoding)
	}
	// It is only measured here, as it must wait its turn for the memory.
	plain, err := f.open()
	if err == nil {
		f.size, err = io.Copy(io.Discard, io.LimitReader(plain, limit+1))
	}
	switch {
	case err != nil:
		return f, fmt.Errorf("the message is not valid %s", f.encoding)
	case f.size > limit:
		return f, errTooLarge
	}
	return f, nil
}

func (f framed) open() (io.Reader, error) {
	r := f.body.Reader()
	if _, err := io.ReadFull(r, make([]byte, prefixSize)); err != nil || f.encoding == "" {
		return r, err
	}
	return decompressors[f.encoding](r)
}

// load is the message's bytes. Its caller has a turn for them.
func (f framed) load() ([]byte, error) {
	r, err := f.open()
	if err != nil {
		return nil, err
	}
	data := make([]byte, f.size)
	_, err = io.ReadFull(r, data)
	return data, err
}

// parse lends the message's bytes to work that takes cost bytes in all.
func (f framed) parse(cost int64, use func(data []byte) error) error {
	spool.Parsing.Enter(cost)
	defer spool.Parsing.Leave(cost)
	data, err := f.load()
	if err != nil {
		return err
	}
	return use(data)
}

// prefixOf comes before a message that is not compressed.
func prefixOf(message []byte) []byte {
	return binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message)))
}

// spoolFrame is a body with one message.
func spoolFrame(message []byte) (*spool.Spool, error) {
	body := new(spool.Spool)
	_, _ = body.Write(prefixOf(message)) // Its error stays for the next write.
	if _, err := body.Write(message); err != nil {
		body.Close()
		return nil, errNotHeld
	}
	return body, nil
}
