// Reads partitions with kafkajs. tests/support/readers.rs describes the commands and the output.
// Any failure ends the process.
'use strict'

const { randomUUID } = require('node:crypto')
const { createInterface } = require('node:readline')
const { crc32 } = require('node:zlib')
const fzstd = require('fzstd')
const { CompressionCodecs, CompressionTypes, Kafka, logLevel } = require('kafkajs')
const lz4 = require('lz4js')
const snappy = require('snappyjs')

const SNAPPY_JAVA_MAGIC = Buffer.from('\x82SNAPPY\0', 'latin1')
const SNAPPY_JAVA_HEADER_BYTES = 16

/**
 * Java's producer writes a header and then blocks, each after its length. Others write one bare block.
 * @param {Buffer} bytes
 * @returns {Uint8Array}
 */
function decompressSnappy(bytes) {
  if (!bytes.subarray(0, SNAPPY_JAVA_MAGIC.length).equals(SNAPPY_JAVA_MAGIC)) {
    return snappy.uncompress(bytes)
  }
  const blocks = []
  for (let at = SNAPPY_JAVA_HEADER_BYTES; at < bytes.length; ) {
    const end = at + 4 + bytes.readUInt32BE(at)
    blocks.push(snappy.uncompress(bytes.subarray(at + 4, end)))
    at = end
  }
  return Buffer.concat(blocks)
}

/** @param {(bytes: Buffer) => Uint8Array} decompress */
function codec(decompress) {
  return () => ({ decompress: async (/** @type {Buffer} */ bytes) => Buffer.from(decompress(bytes)) })
}

CompressionCodecs[CompressionTypes.Snappy] = codec(decompressSnappy)
CompressionCodecs[CompressionTypes.LZ4] = codec(bytes => lz4.decompress(bytes))
CompressionCodecs[CompressionTypes.ZSTD] = codec(bytes => fzstd.decompress(bytes))

/**
 * @param {unknown} cause
 * @returns {never}
 */
function fail(cause) {
  console.error(cause)
  process.exit(1)
}

/**
 * No setting stops kafkajs from resetting an offset that is out of range, but it does log that.
 * @param {import('kafkajs').LogEntry} entry
 */
function failOnReset({ log }) {
  if (log.message.startsWith('Offset out of range')) {
    fail(log.message)
  }
  console.error(log.message, log.error ?? '')
}

/**
 * @param {Buffer | string | null | undefined} bytes
 * @returns {string}
 */
function hex(bytes) {
  return bytes == null ? '-' : `x${Buffer.from(bytes).toString('hex')}`
}

/**
 * @param {import('kafkajs').KafkaMessage} message
 * @returns {string}
 */
function format({ offset, timestamp, key, value, headers }) {
  // The values of a repeated header come as an array.
  const pairs = Object.entries(headers ?? {}).flatMap(([name, values]) =>
    [values].flat().map(one => `${hex(name)}=${hex(one)}`)
  )
  return [offset, timestamp, hex(key), value === null ? '-' : crc32(value), ...pairs].join(' ')
}

/**
 * @param {Kafka} kafka
 * @param {string} topic
 * @param {number} partition
 * @param {number} time
 * @returns {Promise<string>}
 */
async function offsetAt(kafka, topic, partition, time) {
  const admin = kafka.admin()
  await admin.connect()
  const offsets = await admin.fetchTopicOffsetsByTimestamp(topic, time)
  await admin.disconnect()
  return offsets.find(found => found.partition === partition)?.offset ?? fail('no such partition')
}

/**
 * kafkajs reads only as a member of a group, so each read has a group of its own.
 * @param {string} command
 * @returns {Promise<void>}
 */
async function read(command) {
  const [bootstrap, topic, partitionText, isolation, startKind, start, last] = command.split(' ')
  const partition = Number(partitionText)
  const kafka = new Kafka({ brokers: [bootstrap], logLevel: logLevel.WARN, logCreator: () => failOnReset })
  const offset = startKind === 'time' ? await offsetAt(kafka, topic, partition, Number(start)) : start
  const consumer = kafka.consumer({
    groupId: `kafkajs-${randomUUID()}`,
    readUncommitted: isolation === 'read_uncommitted',
    maxWaitTimeInMs: 500,
  })
  let finished = false
  let delivered = false
  consumer.on(consumer.events.CRASH, ({ payload }) => finished || payload.restart || fail(payload.error))
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    const others = payload.memberAssignment[topic].filter(other => other !== partition)
    if (others.length > 0) {
      consumer.pause([{ topic, partitions: others }])
    }
    // A consumer that restarts forgets a seek that it has not acted on.
    if (startKind !== 'earliest' && !delivered) {
      consumer.seek({ topic, partition, offset })
    }
  })
  await consumer.connect()
  await consumer.subscribe({ topic, fromBeginning: true })
  await new Promise((resolve, reject) => {
    /** @param {import('kafkajs').EachBatchPayload} payload */
    async function eachBatch({ batch }) {
      if (finished) {
        return
      }
      delivered = true
      const at = batch.messages.findIndex(message => Number(message.offset) >= Number(last))
      const wanted = at < 0 ? batch.messages : batch.messages.slice(0, at + 1)
      process.stdout.write(wanted.map(message => `${format(message)}\n`).join(''))
      if (at >= 0) {
        finished = true
        resolve(undefined)
      }
    }
    // It commits, as by default, so that it resumes at its place if it has to join again.
    consumer.run({ eachBatch }).catch(reject)
  })
  // Leaving waits for a long poll, which the next read need not do.
  consumer.disconnect().catch(console.error)
}

async function main() {
  for await (const command of createInterface({ input: process.stdin })) {
    await read(command)
  }
  process.exit(0)
}

main().catch(fail)
